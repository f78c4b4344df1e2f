# Kubeflow's kinds, for a cluster that lacks Kubeflow's own CRDs. Muster checks each spec, and says
# what is wrong with it in a Failed condition. One List, so that the kinds can share an anchor.
apiVersion: v1
kind: List
items:
  - apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata: {name: tfjobs.kubeflow.org}
    spec:
      group: kubeflow.org
      scope: Namespaced
      names: {kind: TFJob, plural: tfjobs}
      versions:
        - &v1
          name: v1
          served: true
          storage: true
          subresources: {status: {}}
          schema:
            openAPIV3Schema:
              type: object
              required: [spec]
              properties:
                spec: {type: object, x-kubernetes-preserve-unknown-fields: true}
                status: {type: object, x-kubernetes-preserve-unknown-fields: true}
          additionalPrinterColumns:
            - {name: State, type: string, jsonPath: ".status.conditions[-1:].type"}
            - {name: Job, type: integer, jsonPath: .status.job}
            - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
            - {name: Reason, type: string, jsonPath: ".status.conditions[-1:].message", priority: 1}
  - apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata: {name: pytorchjobs.kubeflow.org}
    spec:
      group: kubeflow.org
      scope: Namespaced
      names: {kind: PyTorchJob, plural: pytorchjobs}
      versions: [*v1]
  - apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata: {name: mxjobs.kubeflow.org}
    spec:
      group: kubeflow.org
      scope: Namespaced
      names: {kind: MXJob, plural: mxjobs}
      versions: [*v1]
  - apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata: {name: xgboostjobs.kubeflow.org}
    spec:
      group: kubeflow.org
      scope: Namespaced
      names: {kind: XGBoostJob, plural: xgboostjobs}
      versions: [*v1]
  - apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata: {name: jaxjobs.kubeflow.org}
    spec:
      group: kubeflow.org
      scope: Namespaced
      names: {kind: JAXJob, plural: jaxjobs}
      versions: [*v1]
  - apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata: {name: mpijobs.kubeflow.org}
    spec:
      group: kubeflow.org
      scope: Namespaced
      names: {kind: MPIJob, plural: mpijobs}
      versions: [{<<: *v1, name: v2beta1}]
  - apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata: {name: trainjobs.trainer.kubeflow.org}
    spec:
      group: trainer.kubeflow.org
      scope: Namespaced
      names: {kind: TrainJob, plural: trainjobs}
      versions: [{<<: *v1, name: v1alpha1}]
  - apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata: {name: trainingruntimes.trainer.kubeflow.org}
    spec:
      group: trainer.kubeflow.org
      scope: Namespaced
      names: {kind: TrainingRuntime, plural: trainingruntimes}
      versions: [{<<: *v1, name: v1alpha1, additionalPrinterColumns: []}]
  - apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata: {name: clustertrainingruntimes.trainer.kubeflow.org}
    spec:
      group: trainer.kubeflow.org
      scope: Cluster
      names: {kind: ClusterTrainingRuntime, plural: clustertrainingruntimes}
      versions: [{<<: *v1, name: v1alpha1, additionalPrinterColumns: []}]
