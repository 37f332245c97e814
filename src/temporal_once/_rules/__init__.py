"""Pure decisions: keys, operation transitions and notifications. No I/O and no clock."""
