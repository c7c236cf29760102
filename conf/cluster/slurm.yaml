# Submit to SLURM, and return. example_site.yaml shows how to keep a site's keys in a file.
name: slurm
