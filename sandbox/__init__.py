"""Local payment, carrier, ticket and mail providers, with their own ledger and faults."""
