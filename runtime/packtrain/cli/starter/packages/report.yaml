parameters:
  file: {type: string, required: true}

tasks:
  export:
    delay_validation: true    # its caller creates the table
    flow:
      totals:
        read:
          connection: dw
          query: SELECT product, sum(total) AS sales FROM orders GROUP BY product
      save:
        write: {file: {expr: "@file"}}
