"""One rank's share of a large job on one device, and a forecast of the job's step."""
