"""What is measured. Nothing here imports from the rest of orchestrator."""
