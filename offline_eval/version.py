"""The release number, read by the build and written into files and reports."""

__version__ = "0.1.0"
