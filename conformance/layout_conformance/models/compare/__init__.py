"""Whether a converted checkpoint holds the values of its source: `layout-conformance compare`."""
