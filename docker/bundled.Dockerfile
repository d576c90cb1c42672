# The service with a tune built in. It needs no database and no writable file system.
# With the image of the Dockerfile beside this one, from the folder that holds the bundle:
#   kernelpick bundle -o kernelpick.bundle
#   docker build -f PATH/TO/bundled.Dockerfile -t kernelpick:tuned .
#   docker run --read-only -e KERNELPICK_API_KEY -p 127.0.0.1:8000:8000 kernelpick:tuned

ARG BASE=kernelpick
FROM ${BASE}
COPY --chmod=444 kernelpick.bundle /etc/kernelpick.bundle
ENV KERNELPICK_BUNDLE=/etc/kernelpick.bundle
# A damaged file fails the build, and not the rollout.
RUN ["kernelpick", "devices"]
