"""How many examples a property gets, by `--hypothesis-profile`.

`full`, the default, gives each its own count. `short` is for `make test`, and `quick` for the simulated GPU.
"""

from hypothesis import HealthCheck, settings

CAPS = {"short": 5, "quick": 3}

settings.register_profile(
    "full", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
for name, cap in CAPS.items():
    settings.register_profile(name, settings.get_profile("full"), max_examples=cap)


def examples(count, **others):
    """Hypothesis' settings for a property that gets `count` examples in the full profile."""
    default = settings().max_examples
    return settings(max_examples=min(count, default) if default in CAPS.values() else count, **others)
