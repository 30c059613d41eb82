"""Tables: a reader for each file format gives a `Table`, and `TableExamples` turns that into examples."""
