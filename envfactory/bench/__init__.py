"""`envfactory bench`: throughput of envfactory and of other vector envs, measured in interleaved rounds."""
