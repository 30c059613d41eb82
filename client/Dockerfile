# From the repository's root:
#   docker build -f client/Dockerfile -t fedort-client .
#   docker run --user "$(id -u)" -v "$PWD:/work" fedort-client \
#     --server fed.example.org:8443 --credential north.pem --data north.npz --state-dir state
# On ARM, the image gets the portable engine.
FROM python:3.12-slim
COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY fedort /source/fedort
RUN pip install --no-cache-dir --constraint /source/constraints.txt /source && rm -r /source
USER nobody
WORKDIR /work
ENTRYPOINT ["fedort", "client"]
