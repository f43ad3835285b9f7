# The image of the cluster process and of the tuner. From the top of the checkout:
#   docker build --file pipelines/container/Dockerfile --tag IMAGE .
FROM python:3.13-slim
RUN --mount=target=/source,rw pip install --no-cache-dir /source
USER 65532
ENTRYPOINT ["nodetune"]
