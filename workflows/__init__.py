"""Order fulfilment. Deterministic code only: effects are in `activities`."""
