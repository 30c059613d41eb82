"""The [server] table: limits, past which a caller is refused. A simulation ignores them."""

from fedort.config.settings.base import Count, Positive, Section


class ServerSettings(Section, frozen=True, kw_only=True):
    max_examples: Count = 10_000_000
    max_change: Positive = 1e6
    max_clients: Count = 100_000
    max_calls: Count = 500
    max_uploads: Count = 256
    max_downloads: Count = 256
