// Makes kubelet pull images from a mirror on the site's own network:
//   outpost serve --filter-module /etc/outpost/registry-mirror.js
// kubelet restarts a running container when its image changes. See which would, before you switch this on:
//   kubectl get pods -A -o json | outpost filter - --diff --filter-module /etc/outpost/registry-mirror.js
import { defineFilter } from 'kube-outpost/filter';

const mirrors = new Map([
  ['docker.io', 'mirror.example:5000/docker'],
  ['registry.k8s.io', 'mirror.example:5000/k8s'],
]);

export default defineFilter({
  name: 'registry-mirror',
  summary: "Pulls images from the site's mirror.",
  resources: ['pods'],
  agents: ['kubelet'],
  after: 'serviceenv',
  rewrite(pod) {
    const { containers = [], initContainers = [], ephemeralContainers = [] } = pod.spec;
    for (const container of [...containers, ...initContainers, ...ephemeralContainers]) {
      container.image = mirrored(container.image);
    }
    return pod;
  },
});

/** `nginx` is short for `docker.io/library/nginx`, and `grafana/loki` for `docker.io/grafana/loki`. */
function mirrored(image) {
  const [, registry = 'docker.io', path] = /^(?:(localhost|[^/]*[.:][^/]*)\/)?(.*)$/.exec(image);
  const library = registry === 'docker.io' && !path.includes('/') ? 'library/' : '';
  return mirrors.has(registry) ? `${mirrors.get(registry)}/${library}${path}` : image;
}
