# docker build -t demur .                                serves on a CPU
# docker build -t demur-gpu --build-arg EXTRAS=all .     adds torch, whose wheels carry CUDA

FROM python:3.15-slim-trixie AS build
ARG EXTRAS=dicom,slides
RUN python3 -m venv /opt/demur
COPY . /source
RUN /opt/demur/bin/pip install --no-cache-dir --only-binary=:all: "/source[$EXTRAS]"

FROM python:3.15-slim-trixie
RUN useradd --uid 10001 --user-group --home-dir /var/lib/demur demur \
    && install -d -m 700 -o demur -g demur /var/lib/demur
COPY --from=build /opt/demur /opt/demur
ENV PATH=/opt/demur/bin:$PATH \
    DEMUR_HOME=/var/lib/demur \
    DEMUR_HOST=0.0.0.0 \
    DEMUR_PORT=8000 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
WORKDIR /var/lib/demur
VOLUME /var/lib/demur
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=15m \
    CMD ["python", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['DEMUR_PORT']), timeout=4); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["demur"]
CMD ["serve"]
