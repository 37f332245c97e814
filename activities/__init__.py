"""Everything that the order app does to the outside world."""
