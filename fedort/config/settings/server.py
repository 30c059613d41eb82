"""The [server] table."""

from fedort.config.settings.base import Count, Positive, Section


class ServerSettings(Section, frozen=True, kw_only=True):
    """The limits beyond which the server refuses a client. A simulation ignores them."""

    max_examples: Count = 10_000_000
    max_change: Positive = 1e6
    max_clients: Count = 100_000
    max_calls: Count = 500
    max_uploads: Count = 256
    max_downloads: Count = 256
