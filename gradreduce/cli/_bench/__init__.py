"""`gradreduce bench`: times each compressor on the devices and link at hand."""
