# From the repository's root:
#   docker build -f docker/Dockerfile --target cpu -t kernelpick .
#   docker build -f docker/Dockerfile --target cuda -t kernelpick:cuda .

FROM python:3.12-slim-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++
WORKDIR /src
COPY . .
RUN python -m pip wheel --no-deps --wheel-dir /wheel .
ARG CUDA=cuda13
RUN python scripts/requirements.py postgres >/wheel/cpu.txt \
    && python scripts/requirements.py ${CUDA} >/wheel/cuda.txt

FROM python:3.12-slim-bookworm AS base
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --create-home kernelpick && install -d -o kernelpick /data
COPY --from=build /wheel /wheel
RUN python -m pip install --no-cache-dir --requirement /wheel/cpu.txt \
    && python -m pip install --no-cache-dir --no-deps /wheel/*.whl
# On this address the service refuses to start without KERNELPICK_API_KEY.
ENV KERNELPICK_HOME=/data KERNELPICK_HOST=0.0.0.0
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=30s \
    CMD ["python", "-c", "import os, urllib.request as r; r.build_opener(r.ProxyHandler({})).open(f\"http://127.0.0.1:{os.environ.get('KERNELPICK_PORT', 8000)}/v2/health/ready\")"]
ENTRYPOINT ["kernelpick"]
CMD ["serve"]

# CUDA's compiler and libraries come as wheels, and the container toolkit mounts the driver.
FROM base AS cuda
RUN python -m pip install --no-cache-dir --requirement /wheel/cuda.txt
ENV KERNELPICK_DEVICE=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001

FROM base AS cpu
USER 10001
