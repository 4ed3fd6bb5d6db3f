"""Requests to sub-environments between steps. Each is served in the process that runs them."""

from envfactory.execution.env_requests.base import EnvRequest, PerEnvValueRequest
from envfactory.execution.env_requests.calls import Apply, Call, CallArguments, Render
from envfactory.execution.env_requests.settings import (
    AssignmentLog,
    ReapplyAttributes,
    SetAttr,
    SetResetOptions,
    warn_about_missing_attributes,
)
from envfactory.execution.env_requests.states import GetState, PreloadClasses, SetRestartSeeds
from envfactory.execution.env_requests.videos import GetEpisodeCounts, RequestVideos, SetEpisodeCounts

__all__ = [
    "Apply",
    "AssignmentLog",
    "Call",
    "CallArguments",
    "EnvRequest",
    "GetEpisodeCounts",
    "GetState",
    "PerEnvValueRequest",
    "PreloadClasses",
    "ReapplyAttributes",
    "Render",
    "RequestVideos",
    "SetAttr",
    "SetEpisodeCounts",
    "SetResetOptions",
    "SetRestartSeeds",
    "warn_about_missing_attributes",
]
