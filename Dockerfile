# CUDA 12.6 is the last that torch pairs with Pascal (P100, P40). It serves cards up to Hopper too, but not Blackwell.
FROM pytorch/pytorch:2.14.1-cuda12.6-cudnn9-runtime

# The image's Python is system-managed, and torch lives in it. NVML needs the "utility" capability.
ENV PIP_BREAK_SYSTEM_PACKAGES=1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

COPY . /opt/stylegan2-hetero
RUN python3 -m pip install --no-cache-dir "/opt/stylegan2-hetero[lmdb,metrics,tensorboard,video]"

WORKDIR /workspace
ENTRYPOINT ["python3", "/opt/stylegan2-hetero/train.py"]
