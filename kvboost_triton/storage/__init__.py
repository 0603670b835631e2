"""The tiers that outlive the process."""
