"""The web page. Its JavaScript and CSS are in `static/`, and are served without a build step."""
