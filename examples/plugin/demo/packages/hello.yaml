tasks:
  greet:
    acme.greet: {who: {expr: "@who"}}
