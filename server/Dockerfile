# From the repository's root:
#   docker build -f server/Dockerfile -t fedort-server .
#   docker run --user "$(id -u)" -p 8443:8443 -v "$PWD:/work" fedort-server \
#     experiment.toml -o run --listen 0.0.0.0:8443 --credential credentials/server.pem
# On ARM it cannot prepare, so there model.path must name a bundle.
FROM python:3.12-slim
COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY fedort /source/fedort
RUN pip install --no-cache-dir --constraint /source/constraints.txt /source && rm -r /source
USER nobody
WORKDIR /work
EXPOSE 8443
ENTRYPOINT ["fedort", "server"]
