# The image of `outpost controller`. The hub itself runs on the host, not in a container.
FROM node:26-slim AS build
WORKDIR /build
COPY package.json package-lock.json ./
RUN npm ci --ignore-scripts
COPY build.mjs tsconfig.json ./
COPY filters filters
COPY src src
RUN node build.mjs --package

# The libraries are all in the bundle.
FROM node:26-slim
WORKDIR /opt/outpost
COPY --from=build /build/package.json ./
COPY --from=build /build/dist dist
USER 65532:65532
ENTRYPOINT ["node", "/opt/outpost/dist/outpost.js"]
CMD ["controller"]
