# CUDA 12.6 is the last that torch pairs with Pascal (P100, P40). It serves cards up to Hopper too, but not Blackwell.
# Nothing here needs BuildKit, which the Docker of an old Ubuntu may lack.
FROM pytorch/pytorch:2.14.1-cuda12.6-cudnn9-runtime

# The image's Python is system-managed, and torch lives in it. NVML needs the "utility" capability.
ENV PIP_BREAK_SYSTEM_PACKAGES=1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

# torch is named so that the build fails, rather than let an extra replace it with one that has no code for Pascal.
COPY . /opt/stylegan2-hetero
RUN torch="$(python3 -c 'from importlib.metadata import version; print(version("torch"))')" \
    && python3 -m pip install --no-cache-dir "torch==$torch" "/opt/stylegan2-hetero[lmdb,tensorboard]"

# So any user has a home, and its .cache outlasts the container. Packages in a mounted .local are the host's.
ENV HOME=/workspace \
    PYTHONNOUSERSITE=1
WORKDIR /workspace
ENTRYPOINT ["/bin/sh", "/opt/stylegan2-hetero/tools/docker-entrypoint.sh"]
