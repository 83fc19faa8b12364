# docker build --tag tensorpier .                          for the CPU
# docker build --tag tensorpier:nvidia --target nvidia .   for NVIDIA GPUs
# Add --build-arg EXTRAS=s3,transformers to the first for Hugging Face models, which the second always serves.
# docs/deployment.md says how to run them.

# Any Debian or Ubuntu whose python3 is 3.11 or newer.
ARG BASE_IMAGE=docker.io/library/debian:bookworm-slim

FROM ${BASE_IMAGE} AS runtime
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends ca-certificates python3 tini \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/* \
    && useradd --uid 10001 --user-group --no-log-init --home-dir /tmp --no-create-home tensorpier \
    && mkdir /models \
    && mkdir --mode 1777 /var/lib/tensorpier
# The server writes only to /var/lib/tensorpier, for its state, and to /tmp, for models from the hub.
ENV PATH=/opt/tensorpier/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    HOME=/tmp \
    XDG_STATE_HOME=/var/lib \
    HF_HOME=/tmp/huggingface \
    TENSORPIER_HOST=0.0.0.0 \
    TENSORPIER_KERNEL_CACHE=/opt/tensorpier/kernels \
    TENSORPIER_PORTABLE_KERNELS=true
EXPOSE 8000 8001
HEALTHCHECK --interval=15s --timeout=10s --start-period=5m CMD ["python", "-m", "tensorpier_server.healthcheck"]
# tini passes signals on, also in the moment before Python can handle them, and reaps a killed worker's children.
ENTRYPOINT ["tini", "--", "tensorpier-server"]
CMD ["--example"]


# The two secrets are optional: a pip.conf, and the authorities to trust on the way to its index.
FROM runtime AS build-cpu
# With gcs too, the CPU image would pass 700 MB.
ARG EXTRAS=s3
# The default index's torch brings gigabytes of CUDA. If this is empty, torch comes from that index all the same.
ARG CPU_TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends python3-pip python3-venv \
    && python3 -m venv --without-pip /opt/tensorpier
COPY pyproject.toml constraints.txt README.md /source/
COPY clients/python/tensorpier /source/clients/python/tensorpier
COPY service /source/service
RUN --mount=type=secret,id=pip,target=/etc/pip.conf \
    --mount=type=secret,id=ca,target=/etc/ssl/certs/ca-certificates.crt \
    install="pip --python /opt/tensorpier/bin/python install --no-cache-dir --constraint /source/constraints.txt" \
    && case "${EXTRAS}" in *torch* | *transformers*) \
        [ -z "${CPU_TORCH_INDEX}" ] || $install --no-deps --index-url "${CPU_TORCH_INDEX}" torch ;; \
    esac \
    && $install "/source[${EXTRAS}]" \
    && find /opt/tensorpier -type d -name tests -prune -exec rm -r {} + \
    && tensorpier-server compile


# Three equals signs rule out torch's +cpu build, and the other brings CUDA's libraries with it.
# `compile` needs CUDA's headers too, at the version that torch chose.
# onnxruntime and onnxruntime-gpu write the same files.
FROM build-cpu AS build-nvidia
RUN --mount=type=secret,id=pip,target=/etc/pip.conf \
    --mount=type=secret,id=ca,target=/etc/ssl/certs/ca-certificates.crt \
    pinned() { sed -n "s/^$1==//p" /source/constraints.txt; } \
    && pip="pip --python /opt/tensorpier/bin/python --no-cache-dir" \
    && $pip install --constraint /source/constraints.txt "torch===$(pinned torch)" "/source[gcs,transformers]" \
    && $pip install "cuda-toolkit[cccl,crt]" \
    && $pip uninstall --yes onnxruntime \
    && $pip install --no-deps "onnxruntime-gpu==$(pinned onnxruntime)"


FROM runtime AS nvidia
# Triton builds each kernel's launcher with a C compiler and Python's headers, and `compile` needs C++.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends g++ gcc libc6-dev python3-dev \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/*
COPY --from=build-nvidia /opt/tensorpier /opt/tensorpier
# torch looks for CUDA's headers here.
RUN ln --symbolic /opt/tensorpier/lib/python3*/site-packages/nvidia/cu13 /usr/local/cuda
# The driver comes from the host: through NVIDIA's container toolkit or, on GKE, mounted at this path.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001
VOLUME /tmp /var/lib/tensorpier


# The last stage is the default target.
FROM runtime AS cpu
COPY --from=build-cpu /opt/tensorpier /opt/tensorpier
USER 10001:10001
VOLUME /tmp /var/lib/tensorpier
