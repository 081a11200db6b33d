"""Time knn_pg beside what a user would do instead. Run: python -m benchmarks --help"""
