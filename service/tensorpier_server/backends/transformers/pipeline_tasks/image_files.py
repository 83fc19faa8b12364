"""Decodes a client's image file."""

import io
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from tensorpier.protocol.errors import Cause, OdlaError
from tensorpier_server.backends.transformers.pipeline_tasks.base import Row

# Pillow knows dozens more, and one of them starts Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


def decode_image(row: Row, max_pixels: int, check_size: Callable[[Row, int, int], None]) -> Image.Image:
    """Its first frame, upright and in RGB. `check_size` gets the width and the height before any pixel is read."""
    try:
        image = Image.open(io.BytesIO(row.content), formats=_FORMATS)
        width, height = image.size
        if width * height > max_pixels:
            raise row.refusal(f"has {width} x {height} pixels, and the limit is {max_pixels} in all", Cause.TOO_LARGE)
        check_size(row, width, height)
        if image.mode in ("I", "F"):
            raise row.refusal("has 32-bit samples, whose range is not known; send 8 or 16 bits")
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I;16"):  # `convert` would clip it, and leave it nearly all white
            return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert("RGB")
        return image.convert("RGB")
    except (OdlaError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise row.refusal(f"has more than the limit of {max_pixels} pixels", Cause.TOO_LARGE) from None
    except UnidentifiedImageError:
        raise row.refusal(
            f"is not an image file ({', '.join(_FORMATS)}); send the file's own bytes, not a URL, a path or base64"
        ) from None
    except Exception as failure:  # Pillow's decoders raise errors of many classes
        raise row.refusal(f"is a damaged image file: {str(failure)[:100]}") from None
