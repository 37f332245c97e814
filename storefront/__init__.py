"""What stands in front of the order app: its client, its commands, the demo and the audit."""
