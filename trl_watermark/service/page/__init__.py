"""The page for people: plain HTML, CSS and JavaScript modules, served as they are."""
