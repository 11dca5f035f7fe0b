"""pytest-benchmark suites, one a subject. Each test times one `contender` at one `work`."""
