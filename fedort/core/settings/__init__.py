"""The tables of an experiment file. docs/experiments.md describes each key."""

from fedort.core.settings.base import Count, Fraction, Names, Table
from fedort.core.settings.compression import UNCOMPRESSED, Compression, CompressionSettings
from fedort.core.settings.data import BUILTIN_DATA, DataSettings, Partition
from fedort.core.settings.fleet import Distribution, Faulty, FleetSettings
from fedort.core.settings.model import LOSS_KINDS, Head, Lora, Loss, ModelSettings
from fedort.core.settings.privacy import Clip, PrivacySettings
from fedort.core.settings.schema import PLAIN, Schema
from fedort.core.settings.server import ServerSettings
from fedort.core.settings.strategy import StrategySettings
from fedort.core.settings.training import LocalSettings, LrSchedule, RoundSettings, Stopping

__all__ = [
    "BUILTIN_DATA",
    "LOSS_KINDS",
    "PLAIN",
    "UNCOMPRESSED",
    "Clip",
    "Compression",
    "CompressionSettings",
    "Count",
    "DataSettings",
    "Distribution",
    "Faulty",
    "FleetSettings",
    "Fraction",
    "Head",
    "LocalSettings",
    "Lora",
    "Loss",
    "LrSchedule",
    "ModelSettings",
    "Names",
    "Partition",
    "PrivacySettings",
    "RoundSettings",
    "Schema",
    "ServerSettings",
    "Stopping",
    "StrategySettings",
    "Table",
]
