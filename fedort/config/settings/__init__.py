"""The tables of an experiment file. docs/experiments.md describes each key."""

from fedort.config.settings.augmentation import Augmentation
from fedort.config.settings.base import Count, Fraction, Names, Section
from fedort.config.settings.changes import Change
from fedort.config.settings.compression import UNCOMPRESSED, Compression, CompressionSettings
from fedort.config.settings.data import BUILTIN_DATA, DataSettings, Partition
from fedort.config.settings.evaluation import EvaluationSettings
from fedort.config.settings.fleet import Distribution, Faulty, FleetSettings
from fedort.config.settings.model import LOSS_KINDS, Head, Lora, Loss, ModelSettings
from fedort.config.settings.privacy import Blt, Clip, PrivacySettings
from fedort.config.settings.schema import PLAIN, Schema, Window
from fedort.config.settings.server import ServerSettings
from fedort.config.settings.strategy import StrategySettings
from fedort.config.settings.text_format import DETECTED, TextFormat
from fedort.config.settings.training import LocalSettings, LrSchedule, RoundSettings, Stopping

__all__ = [
    "BUILTIN_DATA",
    "DETECTED",
    "LOSS_KINDS",
    "PLAIN",
    "UNCOMPRESSED",
    "Augmentation",
    "Blt",
    "Change",
    "Clip",
    "Compression",
    "CompressionSettings",
    "Count",
    "DataSettings",
    "Distribution",
    "EvaluationSettings",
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
    "Section",
    "ServerSettings",
    "Stopping",
    "StrategySettings",
    "TextFormat",
    "Window",
]
