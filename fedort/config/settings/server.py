"""The [server] table."""

from fedort.config.settings.base import Count, Positive, Section


class ServerSettings(Section, frozen=True, kw_only=True):
    """The limits that a server sets its clients. A simulation ignores them."""

    max_examples: Count = 10_000_000
    max_change: Positive = 1e6
    max_clients: Count = 100_000
    max_calls: Count = 500
    max_uploads: Count = 256
    max_downloads: Count = 256
    max_stall: Positive | None = None  # seconds for which a client may make no progress on its task
    keep_states: Count = 10  # how many of their states devices keep, for a rollback or a standby
