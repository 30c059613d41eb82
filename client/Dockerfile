# From the repository's root:
#   docker build -f client/Dockerfile -t fedort-client .
#   docker run --user "$(id -u)" -v "$PWD:/work" fedort-client \
#     --server fed.example.org:8443 --credential north.pem --data north.npz --state-dir state
# On ARM, the image gets the portable engine.
FROM python:3.12 AS build
COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY fedort /source/fedort
COPY kernels /source/kernels
RUN python -m venv /venv && /venv/bin/pip install --no-cache-dir --constraint /source/constraints.txt /source

FROM python:3.12-slim
COPY --from=build /venv /venv
ENV PATH=/venv/bin:$PATH
USER nobody
WORKDIR /work
ENTRYPOINT ["fedort", "client"]
