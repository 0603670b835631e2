"""How many examples a property gets. `--hypothesis-profile=quick` gives each only a few."""

from hypothesis import HealthCheck, settings

FEW = 3

settings.register_profile(
    "full", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("quick", settings.get_profile("full"), max_examples=FEW)


def examples(count, **others):
    """Hypothesis' settings for a property that gets `count` examples in the full profile."""
    return settings(max_examples=min(count, FEW) if settings().max_examples == FEW else count, **others)
