# From the repository's root:
#   docker build -f server/Dockerfile -t fedort-server .
#   docker run --user "$(id -u)" -p 8443:8443 -v "$PWD:/work" fedort-server \
#     experiment.toml -o run --listen 0.0.0.0:8443 --credential credentials/server.pem
FROM python:3.12 AS build
COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY fedort /source/fedort
COPY client/web /source/client/web
COPY kernels /source/kernels
RUN python -m venv /venv && /venv/bin/pip install --no-cache-dir --constraint /source/constraints.txt /source

FROM python:3.12-slim
COPY --from=build /venv /venv
ENV PATH=/venv/bin:$PATH
USER nobody
WORKDIR /work
EXPOSE 8443
ENTRYPOINT ["fedort", "server"]
