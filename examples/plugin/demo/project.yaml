parameters:
  who: world
subscribers:
  acme.timings: {file: timings.tsv}
