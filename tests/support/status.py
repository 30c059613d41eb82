"""Requests to a server's status page."""

import json
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from tests.support.commands import PATIENCE

_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def get(server, path, **options):
    url = server if isinstance(server, str) else server.status_url
    with _OPENER.open(urllib.request.Request(url + path, **options), timeout=PATIENCE) as reply:
        return reply.read().decode()


def facts(server):
    return json.loads(get(server, "status.json"))


def samples(server):
    """The values of /metrics, by name and labels' values in the order of the labels' names."""
    families = text_string_to_metric_families(get(server, "metrics"))
    return {(s.name, *dict(sorted(s.labels.items())).values()): s.value for f in families for s in f.samples}
