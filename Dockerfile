# instep, for `instep launch --kubernetes`. Build it in a checkout, and add your program in an image of your own:
#   docker build --tag instep .                          # for GPUs: --build-arg EXTRAS=cuda,s3,gcs
#   printf 'FROM instep\nCOPY train.py .\n' | docker build --tag example/trainer:1 --file - .
FROM python:3.11-slim-bookworm
ARG EXTRAS=s3,gcs
RUN apt-get update && apt-get install --yes --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md LICENSE /instep/
COPY src /instep/src
RUN pip install --no-cache-dir "/instep[$EXTRAS]" && rm -rf /instep
RUN useradd --create-home --uid 1000 trainer
USER 1000
WORKDIR /home/trainer
CMD ["instep", "doctor"]
