// A picture as a preview, and as the numbers that an image model takes.

import { html } from "./dom.js";

const PREVIEW_HEIGHT = 192;
const [MEAN, DEVIATION] = [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]];

/** A model's file does not say how it was trained, so the user chooses. */
export const SCALINGS = {
  "ImageNet's mean and deviation": (value, channel) => (value / 255 - MEAN[channel]) / DEVIATION[channel],
  "0 to 1": (value) => value / 255,
  "-1 to 1": (value) => value / 127.5 - 1,
  "0 to 255": (value) => Math.round(value),
};

function layoutOf(shape) {
  if (shape.length !== 3 && !(shape.length === 4 && shape[0] === 1)) return null;
  const [first, second, third] = shape.slice(-3);
  for (const channels of [3, 1]) {
    if (first === channels) return { channels, height: second, width: third, planar: true };
    if (third === channels) return { channels, height: first, width: second, planar: false };
  }
  return null;
}

/** Three dimensions with one channel are more often a batch of sequences. */
export function canHoldPicture(shape) {
  const layout = layoutOf(shape);
  return layout && (shape.length === 4 || layout.channels === 3);
}

/** The picture's middle, cropped and scaled to the shape. */
export async function pixelsOf(file, shape, scaling) {
  const { channels, height, width, planar } = layoutOf(shape) ?? {};
  if (!height || !width) throw new Error("a picture needs a shape such as [1, 3, 224, 224] or [1, 224, 224, 3], or one with 1 channel");
  const picture = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not a picture that this browser can read`);
  });
  const zoom = Math.max(width / picture.width, height / picture.height);
  const [across, down] = [picture.width * zoom, picture.height * zoom];
  const canvas = Object.assign(new OffscreenCanvas(width, height).getContext("2d"), { imageSmoothingQuality: "high", fillStyle: "white" });
  canvas.fillRect(0, 0, width, height);
  canvas.drawImage(picture, (width - across) / 2, (height - down) / 2, across, down);
  const rgba = canvas.getImageData(0, 0, width, height).data;
  const grey = (at) => 0.299 * rgba[at] + 0.587 * rgba[at + 1] + 0.114 * rgba[at + 2];
  const area = width * height;
  return Array.from({ length: area * channels }, (_, at) => {
    const [pixel, channel] = planar ? [at % area, Math.floor(at / area)] : [Math.floor(at / channels), at % channels];
    return SCALINGS[scaling](channels === 1 ? grey(4 * pixel) : rgba[4 * pixel + channel], channel);
  });
}

/** A canvas, which stays hidden if the file is not a picture. The page's policy allows no `img` of a file. */
export function preview(file) {
  const canvas = html("canvas", { role: "img", "aria-label": file.name ?? "a picture", hidden: "" });
  createImageBitmap(file, { resizeHeight: PREVIEW_HEIGHT, resizeQuality: "high" }).then(
    (picture) => {
      Object.assign(canvas, { width: picture.width, height: picture.height, hidden: false });
      canvas.getContext("2d").drawImage(picture, 0, 0);
    },
    () => {},
  );
  return canvas;
}
