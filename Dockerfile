# This file has not been built: it follows the steps of scripts/setup.
#   docker build -t baton .
#   docker run --rm -p 8000:8000 --shm-size 2g -e BATON_API_KEY -v baton:/home/baton baton MODEL
# Add `--gpus all` for GPUs. The compiler stays in the image, since Triton needs one at run time.
FROM python:3.11-slim-bookworm
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt /src && rm -rf /src
RUN useradd --create-home baton
USER baton
WORKDIR /home/baton
EXPOSE 8000
ENTRYPOINT ["baton", "serve", "--host", "0.0.0.0"]
