# An image with all four programs and every feature, and nothing else but the CA certificates that clouds need.
ARG BUILDER=rust:1.95-bookworm

FROM $BUILDER AS build
COPY . /source
RUN /source/deploy/build-static /programs

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /programs/ /usr/local/bin/
ENV PATH=/usr/local/bin
USER 65532:65532
ENTRYPOINT ["cidrd"]
