"""Lists what the disk tier has written."""


def files(folder):
    """The chunk files, in the order of their text."""
    return sorted(folder.glob("*-*.safetensors"), key=lambda path: -path.stat().st_mtime_ns)
