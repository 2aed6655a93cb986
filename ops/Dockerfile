# From the repository's root: docker build --file ops/Dockerfile --target program --tag headrace .

FROM python:3.11-bookworm AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/headrace \
    && /opt/headrace/bin/pip install --no-cache-dir --constraint constraints.txt .
# Kernels are compiled here, for any processor of this architecture, so a container starts without compiling.
RUN NUMBA_CPU_NAME=generic /opt/headrace/bin/python -c "from headrace.core.kernels import compile_all; compile_all()"

# Headrace with an empty workspace, to build on.
FROM python:3.11-slim-bookworm AS program
# ssh-keygen verifies the signatures of a governed environment.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-client \
    && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp headrace \
    && mkdir /workspace \
    && install --directory --owner 10001 --group 10001 --mode 700 /workspace/.headrace
COPY --from=build /opt/headrace /opt/headrace
ENV PATH=/opt/headrace/bin:$PATH HEADRACE_METRICS=0.0.0.0:9464
ENV NUMBA_CPU_NAME=generic
ENV NUMBA_CACHE_LOCATOR_CLASSES=UserProvidedCacheLocator,headrace.core.kernel_compiler.ReadOnlyLocator
WORKDIR /workspace
USER 10001:10001
EXPOSE 9464
HEALTHCHECK --interval=10s --start-period=60s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 9464); c.request('GET', '/healthz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["headrace"]
CMD ["run", "--only", "gate,connectors,joins,monitor", "--log-format", "json"]

# The repository's own workspace, as docker-compose.yml runs it.
FROM program AS example
USER root
RUN headrace init /workspace
COPY --chmod=644 ops/compose.toml headrace.toml
USER 10001:10001
