import graphlib

import grimp


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions count. `lint-imports` checks the layers of the packages."""
    graph = grimp.build_graph("spmd", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100


def test_the_integrations_use_only_public_names_and_nothing_imports_them():
    graph = grimp.build_graph("spmd", cache_dir=None)
    ours = graph.find_descendants("spmd.integrations") | {"spmd.integrations"}
    public = {"spmd", "spmd.fx", "spmd.passes", "spmd.pipelining"}
    for module in ours:
        assert graph.find_modules_directly_imported_by(module) <= ours | public, module
        assert graph.find_modules_that_directly_import(module) <= ours, module
