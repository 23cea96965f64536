from setuptools import find_packages, setup

# These folders sit at the top of the checkout, where people look for them, and inside the package
# in a wheel. ds_train/bundled.py finds them in either place.
BUNDLED = {
    f"ds_train._bundled.{folder}": folder for folder in ("recipes", "ds_configs", "modalities")
}

setup(
    packages=[*find_packages(include=["ds_train", "ds_train.*"]), *BUNDLED],
    package_dir=BUNDLED,
    package_data={"ds_train": ["py.typed"]} | {name: ["**/*.yaml", "*.json"] for name in BUNDLED},
    include_package_data=False,
)
