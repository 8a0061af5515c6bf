"""xarray and netCDF as sources and destinations: the conventions, applied to whole trees."""
