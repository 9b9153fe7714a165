# One image for engines and frontends. From the repository's root: docker build -f deploy/Dockerfile -t cypris:0.1.0 .
# torch's wheel brings the CUDA libraries, and the container runtime brings the driver.
FROM python:3.11.13-slim-bookworm

# Triton compiles its launchers, and Cypris its CPU kernels, when the engine first starts.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# torch is most of the image, so it has a layer that a change of Cypris leaves alone.
WORKDIR /usr/src/cypris
COPY constraints.txt ./
RUN pip install --no-cache-dir --requirement constraints.txt
COPY . ./
RUN pip install --no-cache-dir --constraint constraints.txt '.[ray]'

RUN groupadd --gid 10001 cypris \
    && useradd --uid 10001 --gid 10001 --create-home cypris \
    && install -d -o cypris -g cypris /cache
USER 10001:10001
WORKDIR /home/cypris

# Models and compiled kernels. /usr/local/nvidia is where GKE puts the driver.
VOLUME /cache
ENV XDG_CACHE_HOME=/cache \
    HF_HOME=/cache/huggingface \
    TRITON_CACHE_DIR=/cache/triton \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    CYPRIS_HOST=0.0.0.0

EXPOSE 2242 5555
ENTRYPOINT ["cypris"]
CMD ["--help"]
