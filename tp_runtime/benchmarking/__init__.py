"""What `tp-runtime bench` and the scripts in benchmarks/ share."""
