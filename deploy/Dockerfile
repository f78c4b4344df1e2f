# The `muster` command: the agent, or the server. From the repository's root:
#   docker build --file deploy/Dockerfile --tag muster .
FROM python:3.11-slim AS build
COPY . /source
RUN python -m venv /opt/muster && /opt/muster/bin/pip install --no-cache-dir --constraint /source/requirements.txt /source

FROM python:3.11-slim
COPY --from=build /opt/muster /opt/muster
RUN useradd --uid 10001 --create-home --home-dir /var/lib/muster muster
ENV PATH=/opt/muster/bin:$PATH MUSTER_HOME=/var/lib/muster
USER 10001
ENTRYPOINT ["muster"]
