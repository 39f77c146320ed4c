"""The release, for the packaging, the commands and a run's manifest alike."""

VERSION = "0.1.0"
